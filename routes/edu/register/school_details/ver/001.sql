CREATE TABLE {{target_schema}}.{{target_table}} (
    school_id integer NOT NULL REFERENCES register.schools (id),
    pupils integer,
    score numeric(3, 1),
    CONSTRAINT ak_{{target_table}}_4_uniq UNIQUE (school_id)
);
