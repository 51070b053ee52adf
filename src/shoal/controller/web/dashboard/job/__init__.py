"""The parts of a job's page: its actions, logs, tables and timeline."""
