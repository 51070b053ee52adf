-- Adds to every-field-2.sql the fields of measured use.
UPDATE jobs SET record = CAST(json_patch(CAST(record AS TEXT), '{"use":{"cpu_seconds":601.5,"peak_memory":602,"gpu_seconds":603.5,"gpu_busy_seconds":604.5,"peak_gpu_memory":605},"peak_memory":606,"history":[[1.5,2.5,3.5,4,5]],"history_halvings":2}') AS BLOB) WHERE id = 3;
UPDATE workers SET record = CAST(json_patch(CAST(record AS TEXT), '{"use":{"cpu_seconds":607.5}}') AS BLOB) WHERE job = 2 AND slot = 0;
