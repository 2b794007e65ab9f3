INSERT INTO product (code, category, price, in_stock, changed_at) VALUES
    ('KET-1', 'kitchen', 24.90, 10, '2026-07-01 08:00'),
    ('MUG-4', 'kitchen', 3.50, 200, '2026-07-02 09:30'),
    ('LAM-2', NULL, 41.00, 3, '2026-07-03 11:15');
