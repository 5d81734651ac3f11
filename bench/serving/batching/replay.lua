-- Makes wrk send each request of a file once, until the file or the time runs out, and then wait
-- for the last answers. The arguments are the file, the seconds and, to send the file over and over,
-- the word "repeat". In the file, a line with its length comes before each request.

local ffi = require("ffi")
ffi.cdef [[
  struct timespec { long seconds, nanoseconds; };
  int clock_gettime(int clock, struct timespec *time);
  int getpid(void);
  int kill(int pid, int signal);
]]
local CLOCK_MONOTONIC, SIGINT = 1, 2

local time = ffi.new("struct timespec")
local function now()
  ffi.C.clock_gettime(CLOCK_MONOTONIC, time)
  return tonumber(time.seconds) + tonumber(time.nanoseconds) / 1e9
end

local file, limit, repeats, start, upcoming, only_thread
local sent, verified = 0, false
answered, failed, elapsed = 0, 0, 0 -- Global, so that done() can read them.

local function read_request()
  local length = file:read("*l")
  if not length and repeats then
    file:seek("set")
    length = file:read("*l")
  end
  return length and file:read(tonumber(length))
end

function setup(thread)
  only_thread = thread
end

function init(args)
  file, limit = assert(io.open(args[1], "rb")), tonumber(args[2])
  repeats = args[3] == "repeat"
  upcoming = read_request()
end

function request()
  local current = upcoming
  if not verified then -- wrk parses the first result, and does not send it.
    verified = true
    return current
  end
  if not current then
    return "" -- This leaves the connection idle.
  end
  start = start or now()
  sent, upcoming = sent + 1, now() - start < limit and read_request()
  return current
end

function response(status)
  answered = answered + 1
  if status ~= 200 then
    failed = failed + 1
  end
  if answered == sent and not upcoming then
    elapsed = now() - start
    wrk.thread:stop()
    ffi.C.kill(ffi.C.getpid(), SIGINT) -- wrk would otherwise sleep for its whole duration.
  end
end

function done(summary, latency)
  local errors = summary.errors
  print(
    only_thread:get("answered"),
    only_thread:get("failed") + errors.connect + errors.timeout,
    only_thread:get("elapsed"),
    latency:percentile(50) / 1e6,
    latency:percentile(99) / 1e6
  )
end
