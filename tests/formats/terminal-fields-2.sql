-- Adds to every-field-2.sql the field of a shell's job.
UPDATE specs SET record = CAST(json_patch(CAST(record AS TEXT), '{"interactive":true}') AS BLOB) WHERE job = 3;
