SELECT coalesce(city, 'unknown') AS city, count(*) AS schools, sum(pupils) AS pupils, max(score) AS best_score
FROM register.schools
LEFT JOIN register.school_details ON school_id = id
GROUP BY 1
