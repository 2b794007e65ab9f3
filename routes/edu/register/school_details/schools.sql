SELECT id FROM register.schools ORDER BY id
