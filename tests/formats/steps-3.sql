-- A row of the table of steps, with every field set.
INSERT INTO steps VALUES(1,'1',0,'key',CAST('{"job":"1","number":0,"name":"n","placements":[{"worker":{"job":"1","slot":2,"attempt":3},"node":"a","tasks":2,"resources":[1000,2,1],"gpus":[1]}],"started_at":1.5,"state":"failed","finished_at":2.5,"exit":{"code":1},"overlaps":true,"holds_job":true}' AS BLOB));
