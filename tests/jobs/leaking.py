"""Ends with a thread alive, which must fail the job."""

import threading

from ranks import end_the_job

threading.Thread(target=threading.Event().wait, name="patchq-forgotten", daemon=True).start()
end_the_job(seconds=0)
