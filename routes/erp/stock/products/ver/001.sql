CREATE TABLE {{target_schema}}.{{target_table}} (
    id int NOT NULL,
    code varchar(20) NOT NULL,
    category text,
    price numeric(10, 2) NOT NULL,
    in_stock int NOT NULL,
    changed_at timestamp NOT NULL,
    CONSTRAINT ak_{{target_table}}_4_uniq UNIQUE (id)
);
