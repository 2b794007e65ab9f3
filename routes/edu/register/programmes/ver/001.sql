CREATE TABLE {{target_schema}}.{{target_table}} (
    year smallint NOT NULL,
    school_id integer NOT NULL,
    code varchar(10) NOT NULL,
    title text NOT NULL,
    places integer,
    CONSTRAINT ak_{{target_table}}_4_uniq UNIQUE (year, school_id, code)
);
