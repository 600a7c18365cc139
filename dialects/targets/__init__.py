"""What each machine can do. Passes ask these records, and know no machine by name."""
