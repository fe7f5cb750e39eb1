"""All that is known of earlier formats, but for their jobs' files, which `jobs.migration` converts.

runner      takes a database to the current format, in one transaction
format_3    the step from formats 1 and 2, whose tables `format_3.sql` defines
documents   programs and items, which are rewritten as they are read
"""
