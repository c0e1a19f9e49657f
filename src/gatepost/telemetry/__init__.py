"""What operators watch: logs, metrics and traces. None of them holds an argument or a result."""
