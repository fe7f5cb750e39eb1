-- Sends the prebuilt request in the file that the first argument names, and ends with a line of JSON.

function init(args)
  local message = assert(io.open(args[1], "rb")):read("*a")
  -- Replacing the formatter, with no `request` function, lets wrk send it without calling Lua each time.
  wrk.format = function() return message end
end

function done(summary, latency)
  local e = summary.errors
  print(string.format('{"requests": %d, "microseconds": %d, "p99": %d, "errors": %d}',
    summary.requests, summary.duration, latency:percentile(99), e.connect + e.read + e.write + e.status + e.timeout))
end
