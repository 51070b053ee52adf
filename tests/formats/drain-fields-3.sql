-- Adds to every-field-2.sql the reason for a node's drain.
UPDATE nodes SET record = CAST(json_patch(CAST(record AS TEXT), '{"drain_reason":"a fan"}') AS BLOB);
