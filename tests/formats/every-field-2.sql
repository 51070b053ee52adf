BEGIN TRANSACTION;
CREATE TABLE events (
        job INTEGER, seq INTEGER, record BLOB NOT NULL, PRIMARY KEY (job, seq)
    ) WITHOUT ROWID
    ;
INSERT INTO "events" VALUES(2,1,CAST('{"seq":1,"time":214.5,"type":"text 215","job":"2","worker":216,"attempt":217,"generation":218,"node":"text 219","pid":220,"exit_code":221,"signal":222,"reason":"text 223"}' AS BLOB));
INSERT INTO "events" VALUES(3,1,CAST('{"seq":1,"time":1.5,"type":"job_submitted","job":"3"}' AS BLOB));
INSERT INTO "events" VALUES(4,1,CAST('{"seq":1,"time":1.5,"type":"job_submitted","job":"4"}' AS BLOB));
INSERT INTO "events" VALUES(5,1,CAST('{"seq":1,"time":1.5,"type":"job_submitted","job":"5"}' AS BLOB));
INSERT INTO "events" VALUES(6,1,CAST('{"seq":1,"time":1.5,"type":"job_submitted","job":"6"}' AS BLOB));
CREATE TABLE jobs (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        user TEXT NOT NULL,
        queue TEXT NOT NULL,
        state TEXT NOT NULL,
        finished_at REAL,
        record BLOB NOT NULL
    );
INSERT INTO "jobs" VALUES(2,'text 157','text 158','running',168.5,CAST('{"request":{"job":"2","order":156,"user":"text 157","queue":"text 158","label":"text 159","mode":"elastic","min_workers":160,"max_workers":161,"resources":[162,163,2],"priority":164,"time_limit":165.5},"submitted_at":166.5,"state":"running","started_at":167.5,"finished_at":168.5,"reason":"text 169","failure":{"worker":170,"exit_code":171,"signal":172,"output":"text 173"},"teardown":{"then":"requeue","reason":"text 174","for_job":"text 175"},"short_since":176.5,"port":177,"events":178,"worker_seconds":179.5,"group":{"leaders":[180,181],"last_commit":{"rounds":182,"generation":183,"leader":184},"is_open":true,"generation":185,"members":[{"slot":186,"attempt":187,"address":{"host":"text 188","port":189,"machine":"text 190"}},{"slot":191,"attempt":192,"address":{"host":"text 193","port":194,"machine":"text 195"}}],"broken":196,"saved":197,"gather_until":198.5,"stuck_until":199.5,"failed_meetings":200},"progress":{"call":201,"rounds":202,"iterations":203,"workers":204},"tally":{"generation":205,"finished":206,"begun":207,"retried":208,"repeated":209,"sizes":[{"time":210.5,"workers":211},{"time":212.5,"workers":213}]}}' AS BLOB));
INSERT INTO "jobs" VALUES(3,'text 225','text 226','queued',NULL,CAST('{"request":{"job":"3","order":224,"user":"text 225","queue":"text 226","label":"text 227","mode":"gang","min_workers":228,"max_workers":229,"resources":[230,231,2],"priority":232,"time_limit":233.5},"submitted_at":1.5,"state":"queued","started_at":null,"finished_at":null,"reason":"","failure":null,"teardown":{"then":"cancel","reason":"why","for_job":null},"short_since":null,"port":null,"events":0,"worker_seconds":0.0,"group":{},"progress":null,"tally":{}}' AS BLOB));
INSERT INTO "jobs" VALUES(4,'text 235','text 236','succeeded',4.0,CAST('{"request":{"job":"4","order":234,"user":"text 235","queue":"text 236","label":"text 237","mode":"elastic","min_workers":238,"max_workers":239,"resources":[240,241,2],"priority":242,"time_limit":243.5},"submitted_at":1.5,"state":"succeeded","started_at":null,"finished_at":4.0,"reason":"","failure":null,"teardown":{"then":"restart","reason":"why","for_job":null},"short_since":null,"port":null,"events":0,"worker_seconds":0.0,"group":{},"progress":null,"tally":{}}' AS BLOB));
INSERT INTO "jobs" VALUES(5,'text 245','text 246','failed',5.0,CAST('{"request":{"job":"5","order":244,"user":"text 245","queue":"text 246","label":"text 247","mode":"independent","min_workers":248,"max_workers":249,"resources":[250,251,2],"priority":252,"time_limit":253.5},"submitted_at":1.5,"state":"failed","started_at":null,"finished_at":5.0,"reason":"","failure":null,"teardown":{"then":"requeue","reason":"why","for_job":null},"short_since":null,"port":null,"events":0,"worker_seconds":0.0,"group":{},"progress":null,"tally":{}}' AS BLOB));
INSERT INTO "jobs" VALUES(6,'text 255','text 256','cancelled',6.0,CAST('{"request":{"job":"6","order":254,"user":"text 255","queue":"text 256","label":"text 257","mode":"gang","min_workers":258,"max_workers":259,"resources":[260,261,2],"priority":262,"time_limit":263.5},"submitted_at":1.5,"state":"cancelled","started_at":null,"finished_at":6.0,"reason":"","failure":null,"teardown":{"then":"fail","reason":"why","for_job":null},"short_since":null,"port":null,"events":0,"worker_seconds":0.0,"group":{},"progress":null,"tally":{}}' AS BLOB));
CREATE TABLE nodes (name TEXT PRIMARY KEY, record BLOB NOT NULL);
INSERT INTO "nodes" VALUES('text 270',CAST('{"declared":{"name":"text 270","resources":[271,272,2],"label":"text 273","address":"text 274"},"label":"text 275","draining":true}' AS BLOB));
CREATE TABLE readings (
        queue TEXT, user TEXT, record BLOB NOT NULL, PRIMARY KEY (queue, user)
    ) WITHOUT ROWID
    ;
INSERT INTO "readings" VALUES('text 264','text 265',CAST('{"queue":"text 264","user":"text 265","at":266.5,"remembered":[267.5,268.5,269.5]}' AS BLOB));
CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);
INSERT INTO "settings" VALUES('secret','example');
INSERT INTO "settings" VALUES('deleted','1');
CREATE TABLE specs (job INTEGER PRIMARY KEY, record BLOB NOT NULL);
INSERT INTO "specs" VALUES(2,CAST('{"command":["echo","caf\u00e9 \udcff"],"directory":"/data","environment":{"text 111":"text 112"},"mode":"elastic","min_workers":2,"max_workers":9,"resources":[113,114,2],"queue":"text 115","node_label":"text 116","priority":117,"name":"text 118","time_limit":119.5,"max_restarts":120,"bundle":"abababababababababababababababababababababababababababababababab"}' AS BLOB));
INSERT INTO "specs" VALUES(3,CAST('{"command":["true"],"directory":"/","environment":{},"mode":"gang","min_workers":1,"max_workers":1,"resources":[1000,0,0],"queue":null,"node_label":null,"priority":0,"name":"","time_limit":null,"max_restarts":0,"bundle":null}' AS BLOB));
INSERT INTO "specs" VALUES(4,CAST('{"command":["true"],"directory":"/","environment":{},"mode":"elastic","min_workers":1,"max_workers":1,"resources":[1000,0,0],"queue":null,"node_label":null,"priority":0,"name":"","time_limit":null,"max_restarts":0,"bundle":null}' AS BLOB));
INSERT INTO "specs" VALUES(5,CAST('{"command":["true"],"directory":"/","environment":{},"mode":"independent","min_workers":1,"max_workers":1,"resources":[1000,0,0],"queue":null,"node_label":null,"priority":0,"name":"","time_limit":null,"max_restarts":0,"bundle":null}' AS BLOB));
INSERT INTO "specs" VALUES(6,CAST('{"command":["true"],"directory":"/","environment":{},"mode":"gang","min_workers":1,"max_workers":1,"resources":[1000,0,0],"queue":null,"node_label":null,"priority":0,"name":"","time_limit":null,"max_restarts":0,"bundle":null}' AS BLOB));
CREATE TABLE tokens (hash TEXT PRIMARY KEY, user TEXT NOT NULL, is_admin INTEGER NOT NULL);
INSERT INTO "tokens" VALUES('cdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcd','ana',1);
CREATE TABLE usage (
        hour INTEGER,
        user TEXT,
        queue TEXT,
        cpu_seconds REAL NOT NULL,
        gpu_seconds REAL NOT NULL,
        PRIMARY KEY (hour, user, queue)
    ) WITHOUT ROWID;
INSERT INTO "usage" VALUES(10,'ana','prod',120.0,60.0);
CREATE TABLE workers (
        job INTEGER, slot INTEGER, record BLOB NOT NULL, PRIMARY KEY (job, slot)
    ) WITHOUT ROWID;
INSERT INTO "workers" VALUES(2,0,CAST('{"slot":0,"state":"starting","node":"text 121","starts":122,"moves":{"123":"text 124"},"failures":125,"quick_failures":126,"allocation":{"serial":127,"job":"text 128","node":"text 129","gpus":[130,131],"since":132.5},"booked_gpus":["text 133","text 134"],"start_at":135.5,"pid":136,"stopping":{"outcome":"starting","reason":"text 137","term_at":138.5,"kill_at":139.5,"gently":true,"for_job":"text 140"},"presence":{"world":{"host":"text 141","port":142,"machine":"text 143"},"worlds":144,"call":145,"ready":{"host":"text 146","port":147,"machine":"text 148"},"holds_state":true,"start":{"generation":149,"rounds":150},"timeout":151.5,"begun":{"generation":152,"rounds":153},"stuck":154,"trouble":"text 155","left":true},"late":true,"admitted":true}' AS BLOB));
INSERT INTO "workers" VALUES(2,1,CAST('{"slot":1,"state":"pending","node":"n-0"}' AS BLOB));
INSERT INTO "workers" VALUES(2,2,CAST('{"slot":2,"state":"starting","node":"n-0"}' AS BLOB));
INSERT INTO "workers" VALUES(2,3,CAST('{"slot":3,"state":"running","node":"n-0"}' AS BLOB));
INSERT INTO "workers" VALUES(2,4,CAST('{"slot":4,"state":"succeeded","node":"n-0"}' AS BLOB));
INSERT INTO "workers" VALUES(2,5,CAST('{"slot":5,"state":"failed","node":"n-0"}' AS BLOB));
INSERT INTO "workers" VALUES(2,6,CAST('{"slot":6,"state":"lost","node":"n-0"}' AS BLOB));
INSERT INTO "workers" VALUES(2,7,CAST('{"slot":7,"state":"preempted","node":"n-0"}' AS BLOB));
INSERT INTO "workers" VALUES(2,8,CAST('{"slot":8,"state":"stopped","node":"n-0"}' AS BLOB));
CREATE INDEX jobs_by_finish ON jobs (finished_at);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('jobs',6);
COMMIT;
PRAGMA user_version = 2;
