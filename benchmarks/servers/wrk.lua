-- Sends the prebuilt requests in the files that the arguments name, in turn, and ends with a line of JSON.

function init(args)
  local messages, sent = {}, 0
  for number, path in ipairs(args) do
    local file = assert(io.open(path, "rb"))
    messages[number] = file:read("*a")
    file:close()
  end
  function request()
    sent = sent + 1
    return messages[sent % #messages + 1]
  end
end

function request() end  -- wrk calls it for each request only if it exists when the script has loaded.

function done(summary, latency)
  local e = summary.errors
  print(string.format('{"requests": %d, "microseconds": %d, "p99": %d, "errors": %d}',
    summary.requests, summary.duration, latency:percentile(99), e.connect + e.read + e.write + e.status + e.timeout))
end
