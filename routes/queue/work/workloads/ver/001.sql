CREATE TABLE {{target_schema}}.{{target_table}} (
    job_id integer PRIMARY KEY,
    ticket_id integer NOT NULL,
    step text NOT NULL,
    station smallint NOT NULL
);
