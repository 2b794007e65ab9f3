UPDATE {{target_schema}}.{{target_table}} SET title = btrim(title) WHERE title <> btrim(title);
