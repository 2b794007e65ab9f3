CREATE TABLE {{target_schema}}.{{target_table}} (
    id bigint NOT NULL,
    title varchar(200) NOT NULL,
    stage text NOT NULL CHECK (stage IN ('open', 'won', 'lost')),
    amount numeric(12, 2),
    owner_email text,
    updated timestamptz NOT NULL,
    CONSTRAINT ak_{{target_table}}_4_uniq UNIQUE (id)
);
