-- The array 0-10:2%2. Element 0 has failed, 2 runs, 4 is queued, and 8 was cancelled early.
BEGIN TRANSACTION;
CREATE TABLE elements (
        array INTEGER,
        number INTEGER,
        state TEXT NOT NULL,
        finished_at REAL,
        record BLOB NOT NULL,
        UNIQUE (array, number)
    );
INSERT INTO "elements" VALUES(1,0,'failed',0.0,CAST('{"request":{"job":"1_0","order":1,"user":"ana","queue":"default","label":"","mode":"gang","min_workers":1,"max_workers":1,"resources":[1000,0,0],"priority":0,"time_limit":null,"on_time_limit":"fail","grace":null,"nodes":null},"submitted_at":0.0,"state":"failed","started_at":0.0,"last_started_at":null,"finished_at":0.0,"lost_nodes":[],"node_losses":{},"start_delay":0.0,"reason":"worker 0 exited with code 3","failure":{"worker":0,"exit_code":3,"signal":null,"output":""},"teardown":null,"timed_out":false,"gives_way":false,"turn":[1,-6],"short_since":null,"port":null,"events":4,"worker_seconds":0.0,"group":{},"progress":null,"tally":{},"is_held":false,"awaits":[],"changes":null,"array":null,"had_variables":true}' AS BLOB));
INSERT INTO "elements" VALUES(1,4,'queued',NULL,CAST('{"request":{"job":"1_4","order":1,"user":"ana","queue":"default","label":"","mode":"gang","min_workers":1,"max_workers":1,"resources":[1000,0,0],"priority":0,"time_limit":null,"on_time_limit":"fail","grace":null,"nodes":null},"submitted_at":0.0,"state":"queued","started_at":null,"last_started_at":null,"finished_at":null,"lost_nodes":[],"node_losses":{},"start_delay":0.0,"reason":"","failure":null,"teardown":null,"timed_out":false,"gives_way":false,"turn":[1,-4],"short_since":null,"port":null,"events":1,"worker_seconds":0.0,"group":{},"progress":null,"tally":{},"is_held":false,"awaits":[],"changes":null,"array":null,"had_variables":true}' AS BLOB));
INSERT INTO "elements" VALUES(1,2,'running',NULL,CAST('{"request":{"job":"1_2","order":1,"user":"ana","queue":"default","label":"","mode":"gang","min_workers":1,"max_workers":1,"resources":[1000,0,0],"priority":0,"time_limit":null,"on_time_limit":"fail","grace":null,"nodes":null},"submitted_at":0.0,"state":"running","started_at":0.0,"last_started_at":null,"finished_at":null,"lost_nodes":[],"node_losses":{},"start_delay":0.0,"reason":"","failure":null,"teardown":null,"timed_out":false,"gives_way":false,"turn":[1,-5],"short_since":null,"port":2000,"events":2,"worker_seconds":0.0,"group":{},"progress":null,"tally":{},"is_held":false,"awaits":[],"changes":null,"array":null,"had_variables":true}' AS BLOB));
INSERT INTO "elements" VALUES(1,8,'cancelled',0.0,CAST('{"request":{"job":"1_8","order":1,"user":"ana","queue":"default","label":"","mode":"gang","min_workers":1,"max_workers":1,"resources":[1000,0,0],"priority":0,"time_limit":null,"on_time_limit":"fail","grace":null,"nodes":null},"submitted_at":0.0,"state":"cancelled","started_at":null,"last_started_at":null,"finished_at":0.0,"lost_nodes":[],"node_losses":{},"start_delay":0.0,"reason":"cancelled by ana","failure":null,"teardown":null,"timed_out":false,"gives_way":false,"turn":[1,-2],"short_since":null,"port":null,"events":2,"worker_seconds":0.0,"group":{},"progress":null,"tally":{},"is_held":false,"awaits":[],"changes":null,"array":null,"had_variables":true}' AS BLOB));
CREATE TABLE events (
        job INTEGER, seq INTEGER, record BLOB NOT NULL, PRIMARY KEY (job, seq)
    ) WITHOUT ROWID
    ;
INSERT INTO "events" VALUES(1,1,CAST('{"seq":1,"time":0.0,"type":"job_submitted","job":"1"}' AS BLOB));
INSERT INTO "events" VALUES('1_0',1,CAST('{"seq":1,"time":0.0,"type":"job_submitted","job":"1_0"}' AS BLOB));
INSERT INTO "events" VALUES('1_0',2,CAST('{"seq":2,"time":0.0,"type":"worker_started","job":"1_0","worker":0,"attempt":0,"node":"n","pid":1}' AS BLOB));
INSERT INTO "events" VALUES('1_0',3,CAST('{"seq":3,"time":0.0,"type":"worker_failed","job":"1_0","worker":0,"attempt":0,"node":"n","pid":1,"exit_code":3,"reason":"exited with code 3"}' AS BLOB));
INSERT INTO "events" VALUES('1_0',4,CAST('{"seq":4,"time":0.0,"type":"job_failed","job":"1_0","reason":"worker 0 exited with code 3"}' AS BLOB));
INSERT INTO "events" VALUES('1_2',1,CAST('{"seq":1,"time":0.0,"type":"job_submitted","job":"1_2"}' AS BLOB));
INSERT INTO "events" VALUES('1_2',2,CAST('{"seq":2,"time":0.0,"type":"worker_started","job":"1_2","worker":0,"attempt":0,"node":"n","pid":1}' AS BLOB));
INSERT INTO "events" VALUES('1_4',1,CAST('{"seq":1,"time":0.0,"type":"job_submitted","job":"1_4"}' AS BLOB));
INSERT INTO "events" VALUES('1_8',1,CAST('{"seq":1,"time":0.0,"type":"job_submitted","job":"1_8"}' AS BLOB));
INSERT INTO "events" VALUES('1_8',2,CAST('{"seq":2,"time":0.0,"type":"job_cancelled","job":"1_8","reason":"cancelled by ana"}' AS BLOB));
CREATE TABLE jobs (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        user TEXT NOT NULL,
        queue TEXT NOT NULL,
        state TEXT NOT NULL,
        finished_at REAL,
        record BLOB NOT NULL
    );
INSERT INTO "jobs" VALUES(1,'ana','default','running',NULL,CAST('{"request":{"job":"1","order":1,"user":"ana","queue":"default","label":"","mode":"gang","min_workers":1,"max_workers":1,"resources":[1000,0,0],"priority":0,"time_limit":null,"on_time_limit":"fail","grace":null,"nodes":null},"submitted_at":0.0,"state":"running","started_at":0.0,"last_started_at":null,"finished_at":null,"lost_nodes":[],"node_losses":{},"start_delay":0.0,"reason":"","failure":{"worker":0,"exit_code":3,"signal":null,"output":""},"teardown":null,"timed_out":false,"gives_way":false,"turn":null,"short_since":null,"port":null,"events":1,"worker_seconds":0.0,"group":{},"progress":null,"tally":{},"is_held":false,"awaits":[],"changes":null,"array":{"next":3,"early":[4],"ended":{"failed":1,"cancelled":1},"first_failed":"1_0"},"had_variables":true}' AS BLOB));
CREATE TABLE nodes (name TEXT PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE readings (
        queue TEXT, user TEXT, record BLOB NOT NULL, PRIMARY KEY (queue, user)
    ) WITHOUT ROWID
    ;
INSERT INTO "readings" VALUES('default','ana',CAST('{"queue":"default","user":"ana","at":0.0,"remembered":[0.0,0.0,0.0]}' AS BLOB));
CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE specs (job INTEGER PRIMARY KEY, record BLOB NOT NULL);
INSERT INTO "specs" VALUES(1,CAST('{"command":["x"],"directory":"/","environment":{"A":"b"},"mode":"gang","min_workers":1,"max_workers":1,"resources":[1000,0,0],"queue":null,"node_label":null,"priority":0,"name":"","time_limit":null,"max_restarts":0,"bundle":null,"explicit_variables":["A"],"umask":null,"no_local_rank":false,"grace":null,"notice_signal":null,"on_time_limit":"fail","resume":null,"nodes":null,"array":"0-10:2%2","after":[],"after_any":[],"after_failure":[],"output":null,"hold":false,"interactive":false}' AS BLOB));
CREATE TABLE tokens (hash TEXT PRIMARY KEY, user TEXT NOT NULL, is_admin INTEGER NOT NULL);
CREATE TABLE usage (
        hour INTEGER,
        user TEXT,
        queue TEXT,
        cpu_seconds REAL NOT NULL,
        gpu_seconds REAL NOT NULL,
        PRIMARY KEY (hour, user, queue)
    ) WITHOUT ROWID;
CREATE TABLE workers (
        job INTEGER, slot INTEGER, record BLOB NOT NULL, PRIMARY KEY (job, slot)
    ) WITHOUT ROWID;
INSERT INTO "workers" VALUES('1_0',0,CAST('{"slot":0,"state":"failed","node":"n","starts":1,"moves":{"0":"n"},"failures":1,"start_at":0.0,"pid":1,"presence":{}}' AS BLOB));
INSERT INTO "workers" VALUES('1_2',0,CAST('{"slot":0,"state":"running","node":"n","starts":1,"moves":{"0":"n"},"allocation":{"serial":2,"job":"1_2","node":"n","gpus":[],"since":0.0},"start_at":0.0,"pid":1}' AS BLOB));
CREATE INDEX jobs_by_finish ON jobs (finished_at);
CREATE INDEX unfinished_elements ON elements (array, number) WHERE finished_at IS NULL
    ;
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('jobs',1);
COMMIT;
PRAGMA user_version = 3;
