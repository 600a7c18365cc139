"""From one level of IR to the next: schedules, targets and the pipeline."""
