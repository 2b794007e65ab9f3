-- What version 0.2.0 left after it had appended March 1 and 2 of 2026, from pg_dump --inserts. Never edit it.
CREATE SCHEMA _haulwork;
CREATE TABLE _haulwork.ledger (
    source text NOT NULL,
    file text NOT NULL,
    number numeric,
    hash text NOT NULL,
    tables text[] NOT NULL,
    how text NOT NULL,
    format smallint NOT NULL,
    recorded_at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    recorded_by text DEFAULT SESSION_USER NOT NULL
);
COMMENT ON TABLE _haulwork.ledger IS 'The ver/ files that pytest-haulwork has applied';
CREATE TABLE public.items (
    id integer
);
INSERT INTO _haulwork.ledger VALUES ('shop.public.items', '001.sql', 1, 'b6b81176ba0ebd9c07718e9a79d7dc9ba5433fb64ad9b930b2641735cc9fbf2a', '{public.items}', 'run', 1, '2027-01-02 11:55:33.19408+00', 'postgres');
INSERT INTO public.items VALUES (590);
INSERT INTO public.items VALUES (591);
INSERT INTO public.items VALUES (592);
INSERT INTO public.items VALUES (600);
INSERT INTO public.items VALUES (601);
INSERT INTO public.items VALUES (602);
ALTER TABLE ONLY _haulwork.ledger
    ADD CONSTRAINT ledger_pkey PRIMARY KEY (source, file);
GRANT USAGE ON SCHEMA _haulwork TO PUBLIC;
GRANT SELECT ON TABLE _haulwork.ledger TO PUBLIC;
