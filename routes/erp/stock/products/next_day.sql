UPDATE product SET in_stock = 150, changed_at = '2026-07-04 10:00' WHERE code = 'MUG-4';
UPDATE product SET in_stock = 0 WHERE code = 'KET-1';  -- its time stays, so no export sees this
INSERT INTO product (code, category, price, in_stock, changed_at) VALUES ('PAN-7', 'kitchen', 32.00, 12, '2026-07-04 12:00');
