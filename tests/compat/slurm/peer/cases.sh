# What users type, one function for each case. Its stdout must be the same on shoal and on Slurm.
# Cases run side by side, each in an empty folder, so none may depend on which node it gets.

# Print a command's stdout, and then its exit code.
code() { "$@"; echo "exit $?"; }
# Print only a command's exit code.
quietly() { "$@" >/dev/null; echo "exit $?"; }
# Run stdin as a bash script to its end, and print its output and sbatch's exit code.
batch() { { echo '#!/bin/bash'; cat; } >job.sh; quietly sbatch -W -o out "$@" job.sh; cat out; }
held() { sbatch --parsable -H "$@" --wrap true; }
await() { for _ in {1..100}; do eval "$1" && return; sleep 0.3; done; echo "never: $1"; }
ended() { await "[[ -z \$(squeue -h -j $1) ]]"; }
# Slurm's accounting lags, and may hear of an end first. It then names the job "allocation".
accounted() { await "sacct -nXP -j $1 -o JobName,End | grep -v ^allocation | grep -q :"; }
show() { for name; do name=SLURM_$name; echo "$name=${!name-unset}"; done; }
counts() {
    show NTASKS NPROCS NNODES JOB_NUM_NODES NTASKS_PER_NODE TASKS_PER_NODE CPUS_PER_TASK \
        JOB_CPUS_PER_NODE CPUS_ON_NODE MEM_PER_NODE GPUS GPUS_PER_NODE GPUS_ON_NODE PROCID LOCALID
}
export -f code show counts

case_plain_variables() { batch <<<'counts; show JOB_NAME NODEID RESTART_COUNT ARRAY_TASK_ID STEP_ID; echo ${RANK-none}'; }
case_two_nodes_variables() { batch -N2 --ntasks-per-node=2 -c2 --mem=1G <<<counts; }
case_uneven_tasks() { batch -N2 -n3 <<<'show NTASKS NNODES TASKS_PER_NODE; srun -l printenv SLURM_NODEID | sort'; }
case_uneven_cpus() { batch -N2 -n3 <<<'show JOB_CPUS_PER_NODE'; }
case_nodes_without_tasks() { batch -N2 <<<'counts; srun echo task'; }
case_fewer_tasks_than_nodes() { batch -N2 -n1 <<<'show NNODES NTASKS'; }
case_memory_per_cpu() { batch -c2 --mem-per-cpu=200 <<<'show MEM_PER_CPU MEM_PER_NODE'; }
case_gres() { batch --gres=gpu:2 <<<'counts; tr , "\n" <<<$CUDA_VISIBLE_DEVICES | grep -c .'; }
case_gpus_per_node() { batch -N2 --gpus-per-node=1 <<<counts; }
case_gpus_per_task() { batch -N1 -n2 --gpus-per-task=1 <<<'counts; srun printenv CUDA_VISIBLE_DEVICES | sort -u | wc -l'; }
case_exclusive() { batch --exclusive <<<'show CPUS_ON_NODE JOB_CPUS_PER_NODE TASKS_PER_NODE; srun echo task'; }
case_step_variables() {
    batch -N2 --ntasks-per-node=2 <<<'srun -l bash -c "show PROCID LOCALID NODEID NTASKS STEP_ID STEP_NUM_TASKS STEP_NUM_NODES STEP_TASKS_PER_NODE GTIDS" | sort'
}
case_smaller_step() { batch -N2 -n4 <<<'srun -N1 -n1 bash -c "show NTASKS NNODES STEP_NUM_NODES"; srun -n2 printenv SLURM_STEP_ID'; }
case_step_too_large() { batch -n1 <<<'code srun -N2 -n2 true 2>/dev/null'; }
case_step_exit_codes() {
    batch -N1 -n2 <<'END'
exec 2>/dev/null
code srun bash -c 'exit $((SLURM_PROCID + 3))'
code srun bash -c 'kill -9 $$'
code srun no-such-program
END
}
case_step_stdin() { batch -N1 -n2 <<<'echo hello | srun -l cat | sort'; }
case_step_files() { batch -N1 -n2 <<<'srun -o task-%s-%2t.txt printenv SLURM_PROCID; grep . task-*'; }
case_host_names() { batch -N2 <<<'for h in $(scontrol show hostnames); do srun -N1 -n1 -w $h printenv SLURMD_NODENAME; done | sort'; }
case_lone_srun() { code srun -n2 -N1 bash -c 'show JOB_NAME NTASKS STEP_ID; exit 4' | sort; }
case_salloc() { code salloc -N2 -n2 bash -c 'show NTASKS NNODES; srun echo task; exit 5'; }
case_script_exit_code() { batch <<<'exit 7'; }
case_script_killed() { batch <<<'kill -9 $$'; }
case_script_is_copied() {
    printf '#!/bin/sh\necho first "$@"\n' >job.sh
    id=$(sbatch --parsable -H -o out job.sh -x 'a b')
    rm job.sh; scontrol release $id; ended $id; cat out
}
case_name_of_wrap() { quietly sbatch -W -o out --wrap 'echo $SLURM_JOB_NAME'; cat out; }
case_name_from_stdin() { printf '#!/bin/bash\nshow JOB_NAME\n' | quietly sbatch -W -o out; cat out; }
case_file_patterns() { sbatch -W -J name -o '%x-%u-%a-%n-%t-%s-%%.out' -e 'err-%3t' --wrap true >/dev/null; ls; }
case_open_modes() { echo old >out; batch --open-mode=append <<<'echo new'; batch <<<'echo newer'; }
case_directives() {
    batch <<'END'
#SBATCH --job-name="two words" -c2 # note
##SBATCH -c3
 #SBATCH -c4
#SBATCH --mem 1g --tasks-per-node=1
show JOB_NAME CPUS_PER_TASK MEM_PER_NODE NTASKS_PER_NODE
#SBATCH -c5
END
}
case_precedence() { export SBATCH_JOB_NAME=variable; for flag in -Q -Jflag; do batch $flag <<<$'#SBATCH -J script\nshow JOB_NAME'; done; }
case_export() { export A=1 B=2; for list in ALL ALL,A=3 ALL,C=4; do sbatch -W -o out --export=$list --wrap 'echo $A,$B,$C' >/dev/null; tail -n1 out; done; }
case_array() {
    quietly sbatch -W -a 1-5:2%2 -o out-%a --wrap 'env | grep ^SLURM_ARRAY_TASK | sort; exit $SLURM_ARRAY_TASK_ID'
    grep . out-*
}
case_array_folding() { id=$(held -a 1-4,7%2); { squeue -h -j $id -o '%i %t %r'; squeue -hr -j $id -o %i; scancel ${id}_2; squeue -h -j $id -o %i; } | sed "s/^$id/ID/"; scancel $id; }
case_dependencies() {
    first=$(sbatch --parsable -H --wrap 'exit 1')
    ok=$(sbatch --parsable -d afterok:$first --wrap true)
    notok=$(sbatch --parsable -d afternotok:$first -o out --wrap 'echo ran')
    scontrol release $first; ended $notok; cat out
    await "squeue -h -j $ok -o %r | grep Never"; scancel $ok
}
case_times() { for t in 90 20:00 0:30 1:2:3 1-12 1-12:30 960:00:00 0; do id=$(held -t $t); squeue -h -j $id -o %l; scancel $id; done; }
case_refused_options() {
    for flags in -t1h --mem=1.5G --mem=4GiB '--mem=1G --mem-per-cpu=1G' -a5-1 --nonsense -c0 -N9 -c99 \
        --gres=gpu:9 --signal=NOPE --open-mode=x; do
        echo "$flags $(quietly sbatch $flags --wrap true)"
    done
}
case_unknown_dependency() { quietly sbatch -d afterok:999999 --wrap true; }
case_refused_scripts() { for text in '' 'true\n' '#!/bin/sh\r\ntrue\r\n' '\xef\xbb\xbf#!/bin/sh\n' '#!/bin/sh\n#SBATCH word\n' '#!/bin/sh\n#SBATCH -J "a\n'; do printf "$text" >job.sh; quietly sbatch job.sh; done; }
case_squeue_formats() {
    id=$(held -J a-long-job-name -N2 -n2 --mem=2G -t 5)
    squeue -j $id | head -n1
    squeue -j $id -o '%.8j|%10T|%.2t|%M|%l|%L|%D|%C|%m|%R|%u'
    squeue -j $id -O Name:20,State,NumNodes,TimeLimit
    scancel $id
}
case_unknown_jobs() { code scancel 999999; code squeue -h -j 999999; code scontrol show job 999999; code sacct -n -j 999999; code scontrol requeue 999999; }
case_sacct() {
    id=$(sbatch --parsable -J counted -t5 --wrap 'srun true; srun sh -c "exit 2"; exit 3'); ended $id; accounted $id
    sacct -j $id | head -n2
    sacct -P -j $id -o JobID,JobName,State,ExitCode,NNodes,NTasks,AllocCPUS,Timelimit | sed "s/^$id/ID/"
}
case_cancel() {
    id=$(sbatch --parsable --wrap 'touch up; exec sleep 60'); await '[[ -e up ]]'
    code scancel $id; ended $id; accounted $id; sacct -nP -j $id -o State,ExitCode; code scancel $id
}
case_signal_to_shell() {
    id=$(sbatch --parsable -o out --wrap 'trap "echo caught; exit" USR1; touch up; sleep 60 & wait'); await '[[ -e up ]]'
    code scancel -b -s USR1 $id; ended $id; cat out
}
case_show_job() {
    id=$(held -J shown -t 90 -n2 -N1)
    scontrol update JobId=$id JobName=renamed TimeLimit=30
    scontrol show job $id | grep -oE '\b(JobName|JobState|Requeue|Restarts|ExitCode|RunTime|TimeLimit|NumCPUs|NumTasks|StdIn|Dependency)=\S*' | sort
    scancel $id
}
case_host_lists() { for list in 'gpu[01-03,07],cpu5' 'r[1-2]n[1-2]' 'a[9-11]'; do scontrol show hostnames "$list"; done; scontrol show hostlist a1,a2,a3,b,c09,c10; }
case_sinfo() { sinfo | head -n1; sinfo -N -h -o '%N %c %m %G'; }
case_requeue() {
    batch --open-mode=append <<'END' | grep -v '^slurmstepd\|CANCELLED\|^Terminated'
show RESTART_COUNT
[[ $SLURM_RESTART_COUNT ]] || { scontrol requeue $SLURM_JOB_ID; sleep 60; exit 9; }
END
}
case_no_requeue() { batch --no-requeue <<<'code scontrol requeue $SLURM_JOB_ID 2>/dev/null'; }
case_kill_on_bad_exit() { batch -N1 -n2 <<<'code srun -K sh -c "[ \$SLURM_PROCID = 0 ] && exit 3; exec sleep 60" 2>/dev/null'; }
case_signal_to_steps() {
    id=$(sbatch --parsable -o out --wrap "srun bash -c 'trap \"echo caught; exit\" USR1; touch up; while :; do sleep 0.1; done 2>/dev/null'; echo after")
    await '[[ -e up ]]'; code scancel -s USR1 $id; ended $id; grep -x 'caught\|after' out
}
