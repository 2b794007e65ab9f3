-- A database as `haulwork deploy` leaves it with ledger format 1. Users have such databases: never change this file.
CREATE DOMAIN label AS text;
CREATE TABLE items (id int, name label);
CREATE SCHEMA _haulwork;
CREATE TABLE _haulwork.ledger (
    source text NOT NULL,
    file text NOT NULL,
    number numeric,
    hash text NOT NULL,
    tables text[] NOT NULL,
    how text NOT NULL,
    format smallint NOT NULL,
    recorded_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    recorded_by text NOT NULL DEFAULT session_user,
    PRIMARY KEY (source, file));
INSERT INTO _haulwork.ledger VALUES
    ('', 'a.sql', NULL, '33151f09b604236c47d6394f80c5aa5721af1e0498da7cf5f89a17be9880ecfb',
        '{}', 'deploy', 1, '2026-07-09 08:00:00+00', 'etl'),
    ('shop.public.items', '001.sql', 1, 'fa9382ca5464dc311449fcb63fd075a3debde0b2c95bab80b7d8029d8e1f4560',
        '{public.items}', 'deploy', 1, '2026-07-09 08:00:01+00', 'etl');
