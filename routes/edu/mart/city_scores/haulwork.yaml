# Pupils and inspection scores by city. The table is made anew from the query each night.
depends: [edu.register.school_details]

actions:
  - do: shadow
    input: by_city.sql
