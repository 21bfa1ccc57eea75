"""What a record says, in sentences and tables. The terminal, the report, MLflow and exports all show these."""
