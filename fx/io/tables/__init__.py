"""Readers for CSV, TSV, text, Excel and Parquet tables, in one file or in shards."""
