INSERT INTO work.workloads VALUES (7, 3, 'Finished since', 1);
