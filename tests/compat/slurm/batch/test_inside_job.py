"""Tests of shoal's own API and training inside a batch script and its tasks."""

WORLD = """
    import shoal
    world = shoal.world()
    kept = {"load": int, "map": lambda state, data: 1, "update": lambda state, total: state + total}
    state = shoal.iterate(0, partitions=2, iterations=3, **kept).state
    print(f"size {world.size}, state {state}\\n", end="")
"""


def test_a_task_has_its_jobs_token_and_its_steps_size_whatever_is_exported(slurm):
    task = "echo $SHOAL_STEP_TASKS $SHOAL_STEP_WORKERS ${SHOAL_TOKEN%%.*} ${SHOAL_ADDRESS%%:*}"
    job = slurm.sbatch(f"srun --export=NONE sh -c '{task}'", "-N2", "-n3")
    assert slurm.output(job) == "3 2 shoal-job http\n" * 3


def test_training_is_alone_in_the_script_a_gang_on_every_node_and_otherwise_refused(slurm):
    slurm.write("world.py", WORLD)
    script = """
        python world.py > alone 2>&1
        srun -n2 --ntasks-per-node=1 python world.py > gang
        srun -N1 -n2 python world.py 2> uneven
    """
    slurm.wait(slurm.sbatch(script, "-N2", "--ntasks-per-node=2"))
    assert "this process works alone" in slurm.read("alone")
    assert slurm.read("alone").endswith("size 1, state 6\n")
    assert slurm.read("gang") == "size 2, state 6\n" * 2
    assert slurm.read("uneven").count("this step has 2 tasks on 1 of them") == 2
