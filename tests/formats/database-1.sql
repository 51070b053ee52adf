BEGIN TRANSACTION;
CREATE TABLE events (
        job INTEGER, seq INTEGER, record BLOB NOT NULL, PRIMARY KEY (job, seq)
    ) WITHOUT ROWID
    ;
INSERT INTO "events" VALUES(1,1,CAST('{"seq":1,"time":1798227066.1073833,"type":"job_submitted","job":"1"}' AS BLOB));
INSERT INTO "events" VALUES(1,2,CAST('{"seq":2,"time":1798227066.1196675,"type":"worker_started","job":"1","worker":0,"attempt":0,"node":"n-0","pid":13255}' AS BLOB));
INSERT INTO "events" VALUES(1,3,CAST('{"seq":3,"time":1798227066.1221578,"type":"worker_succeeded","job":"1","worker":0,"attempt":0,"node":"n-0","pid":13255,"exit_code":0}' AS BLOB));
INSERT INTO "events" VALUES(1,4,CAST('{"seq":4,"time":1798227066.12221,"type":"job_succeeded","job":"1"}' AS BLOB));
INSERT INTO "events" VALUES(2,1,CAST('{"seq":1,"time":1798227067.111994,"type":"job_submitted","job":"2"}' AS BLOB));
INSERT INTO "events" VALUES(2,2,CAST('{"seq":2,"time":1798227067.1302736,"type":"worker_started","job":"2","worker":0,"attempt":0,"node":"n-0","pid":13257}' AS BLOB));
INSERT INTO "events" VALUES(2,3,CAST('{"seq":3,"time":1798227067.1304526,"type":"worker_failed","job":"2","worker":0,"attempt":0,"node":"n-0","pid":13257,"exit_code":3,"reason":"exited with code 3"}' AS BLOB));
INSERT INTO "events" VALUES(2,4,CAST('{"seq":4,"time":1798227067.1305707,"type":"job_failed","job":"2","reason":"worker 0 exited with code 3"}' AS BLOB));
INSERT INTO "events" VALUES(3,1,CAST('{"seq":1,"time":1798227068.1176097,"type":"job_submitted","job":"3"}' AS BLOB));
INSERT INTO "events" VALUES(3,2,CAST('{"seq":2,"time":1798227068.1286137,"type":"worker_started","job":"3","worker":0,"attempt":0,"node":"n-0","pid":13259}' AS BLOB));
INSERT INTO "events" VALUES(3,3,CAST('{"seq":3,"time":1798227068.1365862,"type":"worker_started","job":"3","worker":1,"attempt":0,"node":"n-0","pid":13262}' AS BLOB));
INSERT INTO "events" VALUES(4,1,CAST('{"seq":1,"time":1798227069.1228256,"type":"job_submitted","job":"4"}' AS BLOB));
CREATE TABLE jobs (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        user TEXT NOT NULL,
        queue TEXT NOT NULL,
        state TEXT NOT NULL,
        finished_at REAL,
        record BLOB NOT NULL
    );
INSERT INTO "jobs" VALUES(1,'ana','prod','succeeded',1798227066.12221,CAST('{"request":{"job":"1","order":1,"user":"ana","queue":"prod","label":"","mode":"gang","min_workers":1,"max_workers":1,"resources":[1000,0,0],"priority":0,"time_limit":null},"submitted_at":1798227066.1073833,"state":"succeeded","started_at":1798227066.1076791,"finished_at":1798227066.12221,"reason":"","failure":null,"teardown":null,"short_since":null,"port":null,"events":4,"group":{},"progress":null,"tally":{}}' AS BLOB));
INSERT INTO "jobs" VALUES(2,'ana','prod','failed',1.79822706713057065006e+09,CAST('{"request":{"job":"2","order":2,"user":"ana","queue":"prod","label":"","mode":"gang","min_workers":1,"max_workers":1,"resources":[1000,0,0],"priority":0,"time_limit":null},"submitted_at":1798227067.111994,"state":"failed","started_at":1798227067.1121385,"finished_at":1798227067.1305707,"reason":"worker 0 exited with code 3","failure":{"worker":0,"exit_code":3,"signal":null,"output":"oops\n"},"teardown":null,"short_since":null,"port":null,"events":4,"group":{},"progress":null,"tally":{}}' AS BLOB));
INSERT INTO "jobs" VALUES(3,'ana','prod','running',NULL,CAST('{"request":{"job":"3","order":3,"user":"ana","queue":"prod","label":"","mode":"gang","min_workers":2,"max_workers":2,"resources":[1000,0,0],"priority":0,"time_limit":null},"submitted_at":1798227068.1176097,"state":"running","started_at":1798227068.1177585,"finished_at":null,"reason":"","failure":null,"teardown":null,"short_since":null,"port":25224,"events":3,"group":{},"progress":null,"tally":{}}' AS BLOB));
INSERT INTO "jobs" VALUES(4,'ana','prod','queued',NULL,CAST('{"request":{"job":"4","order":4,"user":"ana","queue":"prod","label":"","mode":"gang","min_workers":1,"max_workers":1,"resources":[1000,0,0],"priority":0,"time_limit":null},"submitted_at":1798227069.1228256,"state":"queued","started_at":null,"finished_at":null,"reason":"","failure":null,"teardown":null,"short_since":null,"port":null,"events":1,"group":{},"progress":null,"tally":{}}' AS BLOB));
CREATE TABLE nodes (name TEXT PRIMARY KEY, record BLOB NOT NULL);
INSERT INTO "nodes" VALUES('n-0',CAST('{"declared":{"name":"n-0","resources":[2000,1073741824,0],"label":"","address":"127.0.0.1"},"label":null,"draining":false}' AS BLOB));
INSERT INTO "nodes" VALUES('n-1',CAST('{"declared":{"name":"n-1","resources":[2000,1073741824,0],"label":"","address":"127.0.0.1"},"label":"old","draining":true}' AS BLOB));
CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);
INSERT INTO "settings" VALUES('secret','an example');
CREATE TABLE specs (job INTEGER PRIMARY KEY, record BLOB NOT NULL);
INSERT INTO "specs" VALUES(1,CAST('{"command":["/bin/sh","-c","true"],"directory":"/","environment":{},"mode":"gang","min_workers":1,"max_workers":1,"resources":[1000,0,0],"queue":"prod","node_label":null,"priority":0,"name":"first","time_limit":null,"max_restarts":0,"bundle":null}' AS BLOB));
INSERT INTO "specs" VALUES(2,CAST('{"command":["/bin/sh","-c","echo oops; exit 3"],"directory":"/","environment":{},"mode":"gang","min_workers":1,"max_workers":1,"resources":[1000,0,0],"queue":"prod","node_label":null,"priority":0,"name":"","time_limit":null,"max_restarts":0,"bundle":null}' AS BLOB));
INSERT INTO "specs" VALUES(3,CAST('{"command":["/bin/sh","-c","[ $SHOAL_RESTARTS = 1 ] || /bin/sleep 600"],"directory":"/","environment":{},"mode":"gang","min_workers":2,"max_workers":2,"resources":[1000,0,0],"queue":"prod","node_label":null,"priority":0,"name":"","time_limit":null,"max_restarts":0,"bundle":null}' AS BLOB));
INSERT INTO "specs" VALUES(4,CAST('{"command":["/bin/sh","-c","echo $GREETING"],"directory":"/","environment":{"GREETING":"hello"},"mode":"gang","min_workers":1,"max_workers":1,"resources":[1000,0,0],"queue":"prod","node_label":null,"priority":0,"name":"","time_limit":null,"max_restarts":0,"bundle":null}' AS BLOB));
CREATE TABLE tokens (hash TEXT PRIMARY KEY, user TEXT NOT NULL, is_admin INTEGER NOT NULL);
INSERT INTO "tokens" VALUES('1fa08ecb6626d06a857f8fd749514cffd29ef37895674fd2ba36279d7d296596','ana',0);
CREATE TABLE workers (
        job INTEGER, slot INTEGER, record BLOB NOT NULL, PRIMARY KEY (job, slot)
    ) WITHOUT ROWID;
INSERT INTO "workers" VALUES(1,0,CAST('{"slot":0,"state":"succeeded","node":"n-0","starts":1,"moves":{"0":"n-0"},"start_at":1798227066.1076791,"pid":13255,"presence":{}}' AS BLOB));
INSERT INTO "workers" VALUES(2,0,CAST('{"slot":0,"state":"failed","node":"n-0","starts":1,"moves":{"0":"n-0"},"failures":1,"start_at":1798227067.1121385,"pid":13257,"presence":{}}' AS BLOB));
INSERT INTO "workers" VALUES(3,0,CAST('{"slot":0,"state":"running","node":"n-0","starts":1,"moves":{"0":"n-0"},"allocation":{"serial":3,"job":"3","node":"n-0","gpus":[],"since":1798227068.1177585},"start_at":1798227068.1177585,"pid":13259}' AS BLOB));
INSERT INTO "workers" VALUES(3,1,CAST('{"slot":1,"state":"running","node":"n-0","starts":1,"moves":{"0":"n-0"},"allocation":{"serial":4,"job":"3","node":"n-0","gpus":[],"since":1798227068.1177585},"start_at":1798227068.1286564,"pid":13262}' AS BLOB));
CREATE INDEX jobs_by_finish ON jobs (finished_at);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('jobs',4);
COMMIT;
PRAGMA user_version = 1;
