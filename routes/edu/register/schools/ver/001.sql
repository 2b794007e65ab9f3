CREATE TABLE {{target_schema}}.{{target_table}} (
    id integer NOT NULL,
    name varchar(120) NOT NULL,
    kind text NOT NULL CHECK (kind IN ('basic', 'secondary', 'vocational')),
    city text,
    founded date,
    languages text[],
    CONSTRAINT ak_{{target_table}}_4_uniq UNIQUE (id)
);
GRANT SELECT ON {{target_schema}}.{{target_table}} TO analysts;
