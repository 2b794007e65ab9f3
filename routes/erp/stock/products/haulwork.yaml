# The products that have changed since the last run. dapu keeps the time of the last one as its watermark.
actions:
  - do: export
    file: changed.sql
    to: direct
    changedetection: ts
    ts_col: changed_at
    pkcols: [id]
    cols: [id, code, category, price, in_stock, changed_at]
