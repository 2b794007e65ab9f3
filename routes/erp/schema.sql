-- The part of the ERP's database that the exports read. The output of pg_dump works here too.
CREATE TABLE product (
    product_id serial PRIMARY KEY,
    code varchar(20) NOT NULL,
    category text,
    price numeric(10, 2) NOT NULL,
    in_stock int NOT NULL,
    changed_at timestamp NOT NULL
);
