"""Why a recording says a token: the job, its stages, and its downloads."""
