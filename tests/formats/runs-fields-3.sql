-- Adds to every-field-2.sql a job's first start and its total running time.
UPDATE jobs SET record = CAST(json_patch(CAST(record AS TEXT), '{"first_started_at":701.5,"run_seconds":702.5}') AS BLOB) WHERE id = 3;
