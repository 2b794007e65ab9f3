INSERT INTO register.schools (id, name, kind) VALUES
    (17, 'Männiku Põhikool', 'basic'),
    (18, 'Sadama Gümnaasium', 'secondary'),
    (23, 'Järve Ametikool', 'vocational');
