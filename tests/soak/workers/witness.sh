# The functions by which every worker of the soak testifies. $SOAK is the part's directory.

me="$SHOAL_JOB_ID $SHOAL_WORKER $SHOAL_RESTARTS"

# Add a line to the journal.
note() {
    what=$1; shift
    echo "$what $me $$ $*" >> "$SOAK/journal"
}

# claim NAME FD: lock a file until this process and all that it starts are gone, and note each
# other worker that still claims NAME. Both lock before they look, so one of them sees the other.
claim() {
    own="$SOAK/claims/$1@$me"
    eval "exec $2>> \"\$own\""
    flock "$2" && echo held >&"$2"
    for other in "$SOAK/claims/$1@"*; do
        if [ "$other" != "$own" ] && [ -s "$other" ]; then
            flock --nonblock --shared --conflict-exit-code 75 5 5< "$other"
            case $? in
                0) : > "$other" ;;
                75) note overlap "$1" "${other##*@}" ;;
            esac
        fi
    done
}

begin() {
    note start "$SHOAL_NODE" "$CUDA_VISIBLE_DEVICES"
    claim "slot-$SHOAL_JOB_ID-$SHOAL_WORKER" 9
    if [ -n "$CUDA_VISIBLE_DEVICES" ]; then  # a rank sees its neighbours' GPUs too
        claim "$(echo "$CUDA_VISIBLE_DEVICES" | cut -d, -f $((${SHOAL_GPUS:-0} + 1)))" 8
    fi
}

# Print until the soak lets the job finish. The child in its own session is there to be left behind.
work() {
    setsid sleep 86400 > /dev/null 2>&1 &
    note ready "$1"
    until [ -e "$SOAK_GO" ]; do
        echo "$me is at work, and prints enough to need another page of the disk now and then"
        sleep 0.25
    done
}
