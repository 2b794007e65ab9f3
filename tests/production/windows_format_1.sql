-- _haulwork.windows as format 1 stores it. Never change this file: it stands for users' databases.
CREATE SCHEMA _haulwork;
CREATE TABLE _haulwork.windows (
    id bigint GENERATED ALWAYS AS IDENTITY,
    task text NOT NULL,
    action text NOT NULL,
    start_at timestamptz NOT NULL,
    end_at timestamptz NOT NULL,
    state text NOT NULL,
    request text NOT NULL,
    relation oid,
    format smallint NOT NULL,
    recorded_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    recorded_by text NOT NULL DEFAULT session_user,
    PRIMARY KEY (task, id));
CREATE TABLE items (id int);
INSERT INTO items VALUES (0);
INSERT INTO _haulwork.windows (task, action, start_at, end_at, state, request, relation, format) VALUES
    ('old.public.items', '', '0001-01-01Z', '2026-03-02Z', 'unrecorded', '580987f8666bd822', 16400, 1),
    ('old.public.items', '', '2026-03-01Z', '2026-03-04Z', 'tried', '580987f8666bd822', 16400, 1),
    ('old.public.items', 'json r.json', '2026-03-01Z', '2026-03-04Z', 'loaded', '580987f8666bd822', 16400, 1),
    ('old.public.items', '', '2026-03-02Z', '2026-03-03Z', 'forgotten', '580987f8666bd822', 16400, 1),
    ('old.public.items', 'json r.json', '2026-03-04Z', '2026-03-05Z', 'partial', '580987f8666bd822', 16400, 1),
    ('old.public.items', '', '2026-03-05Z', '2026-03-06Z', 'assumed', '580987f8666bd822', 16400, 1);
