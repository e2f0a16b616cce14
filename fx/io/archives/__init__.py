"""Files that hold many items: tar, zip, and Parquet or Arrow with a column of file contents."""
