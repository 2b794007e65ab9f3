SELECT product_id AS id, code, category, price, in_stock, changed_at
FROM product
WHERE changed_at >= '{{last_ts_value}}'
ORDER BY changed_at
