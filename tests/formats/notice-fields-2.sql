-- Adds to every-field-2.sql the fields of a notice, a job's own grace and its time limit.
UPDATE jobs SET record = CAST(json_patch(CAST(record AS TEXT), '{"request":{"on_time_limit":"requeue","grace":301.5},"timed_out":true,"gives_way":true,"turn":[302,303]}') AS BLOB) WHERE id = 2;
UPDATE specs SET record = CAST(json_patch(CAST(record AS TEXT), '{"time_limit":304.5,"grace":305.5,"notice_signal":10,"on_time_limit":"requeue","resume":"1"}') AS BLOB) WHERE job = 3;
UPDATE workers SET record = CAST(json_patch(CAST(record AS TEXT), '{"stopping":{"noticed_at":306.5,"notice_signal":12},"heeds_notice":true,"stop_at_call":307,"is_unfinished":true}') AS BLOB) WHERE job = 2 AND slot = 0;
