# What stands for each source database in tests, by the alias of the routes that read it.
sources:
  erp: [erp/schema.sql, erp/rows.sql]
