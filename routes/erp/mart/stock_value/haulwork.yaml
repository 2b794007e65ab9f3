# What the stock is worth, by category.
depends: [erp.stock.products]

actions:
  - do: shadow
    input: by_category.sql
