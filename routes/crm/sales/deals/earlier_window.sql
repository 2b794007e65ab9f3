INSERT INTO sales.deals (id, title, stage, updated) VALUES
    (101, 'Warehouse shelving', 'open', '2026-07-08T09:00:00Z'),
    (90, 'Forklift service', 'lost', '2026-07-08T11:00:00Z');
