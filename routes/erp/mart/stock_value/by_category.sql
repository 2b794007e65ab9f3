SELECT coalesce(category, 'other') AS category, sum(price * in_stock) AS worth
FROM stock.products
GROUP BY 1
