CREATE TABLE {{target_schema}}.{{target_table}} (
    ticket_id integer NOT NULL,
    process integer NOT NULL,
    state text NOT NULL,
    created timestamp NOT NULL,
    CONSTRAINT ak_{{target_table}}_4_uniq UNIQUE (ticket_id)
);
