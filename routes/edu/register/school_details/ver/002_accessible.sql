ALTER TABLE {{target_schema}}.{{target_table}} ADD accessible boolean;
