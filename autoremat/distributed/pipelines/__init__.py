"""One budget for a rank's chunks and their micro-batches."""
