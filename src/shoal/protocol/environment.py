"""The environment variables that clients and workers read. The last group is private to shoal."""

HOME = "SHOAL_HOME"
ADDRESS = "SHOAL_ADDRESS"
TOKEN = "SHOAL_TOKEN"
CA_FILE = "SHOAL_CA_FILE"

JOB_ID = "SHOAL_JOB_ID"
ARRAY_ID = "SHOAL_ARRAY_ID"
ARRAY_INDEX = "SHOAL_ARRAY_INDEX"
NODE = "SHOAL_NODE"
NODE_ADDRESS = "SHOAL_NODE_ADDRESS"
WORKER = "SHOAL_WORKER"
RESTARTS = "SHOAL_RESTARTS"
GPUS = "SHOAL_GPUS"  # the worker's own, as ordinals among those that it sees
TRANSPORT = "SHOAL_TRANSPORT"
GRADIENTS = "SHOAL_GRADIENTS"  # what carries gradients between workers
NODE_VARIABLES = "SHOAL_NODE_VARIABLES"  # the names of an agent's variables that its workers get
CGROUP = "SHOAL_CGROUP"  # where an agent makes its workers' cgroups
MAX_PROCESSES = "SHOAL_MAX_PROCESSES"  # for each worker in a cgroup
VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"

MODE = "SHOAL_JOB_MODE"
MIN_WORKERS = "SHOAL_JOB_MIN_WORKERS"
MAX_WORKERS = "SHOAL_JOB_MAX_WORKERS"
SECRET = "SHOAL_JOB_SECRET"
CONTACT_FILE = "SHOAL_CONTACT_FILE"
SCRATCH = "SHOAL_SCRATCH"
IMPORT_PATH = "SHOAL_IMPORT_PATH"
SCRIPT = "SHOAL_JOB_SCRIPT"  # the path of the job's stored script
INFO = "SHOAL_JOB_INFO"  # the path of a `RunInfo`
CERTIFICATE = "SHOAL_JOB_CERTIFICATE"  # the path of the controller's own certificate
BATCH = "SHOAL_BATCH"  # 1 in a batch job
STEP_TASKS = "SHOAL_STEP_TASKS"  # how many tasks its step has
STEP_WORKERS = "SHOAL_STEP_WORKERS"  # in how many of the job's workers those run
REPLACED = "SHOAL_REPLACED"
