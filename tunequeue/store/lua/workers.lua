-- Workers' leases, the dispatcher's lease, and views of the pool.

local DISPATCHER_LEASE = 3

local function pool_json(workers, attempts)
  local runs = call('HVALS', KEY.runs)
  for i, json in ipairs(runs) do
    local run = cjson.decode(json)
    runs[i] = run_json(run, run.scheduler and members_of(run))
  end
  local time = now()
  return string.format('{"now":%.6f,"real_time":%.6f,"size":%d', time, real_time(), call('ZCARD', KEY.leases))
    .. ',"workers":' .. json_list(workers) .. ',"runs":' .. json_list(runs) .. ',"attempts":' .. json_list(attempts)
    .. ',"expired":' .. json_texts(call('ZRANGEBYSCORE', KEY.leases, '-inf', time))
    .. ',"drained":' .. json_texts(call('SMEMBERS', KEY.drained)) .. '}'
end

function ops.snapshot()
  return pool_json(call('HVALS', KEY.workers), call('HVALS', KEY.attempts))
end

-- Renews the worker's lease, and returns the pool with only its own attempts.
function ops.heartbeat(args, raw)
  even_when_full()
  call('ZADD', KEY.leases, tick() + args.lost_after, args.worker)
  if call('HGET', KEY.workers, args.worker) ~= raw[1] then
    local joined = call('HSET', KEY.workers, args.worker, raw[1]) == 1
    if joined or args.news then wake('dispatcher') end
  end
  local attempts = call('SMEMBERS', assigned_key(args.worker))
  for i, id in ipairs(attempts) do attempts[i] = call('HGET', KEY.attempts, id) end
  return pool_json({}, attempts)
end

-- Takes or renews the dispatcher's lease, and returns the snapshot to plan from.
function ops.acquire_dispatcher_lease(args)
  even_when_full()
  local time = tick()
  local lease = call('HMGET', KEY.dispatcher, 'worker', 'expires')
  if lease[1] and lease[1] ~= args.worker and tonumber(lease[2]) > time then return refused('not_dispatcher') end
  call('HSET', KEY.dispatcher, 'worker', args.worker, 'round', args.round, 'expires', time + DISPATCHER_LEASE)
  return ops.snapshot()
end

-- From here on its attempts cannot write. `how` is lost or left.
-- Of all who notice at once, only one is told that it removed the worker, and so clears up its queues.
function ops.remove_worker(args)
  local expires = call('ZSCORE', KEY.leases, args.worker)
  if args.if_lapsed and (not expires or tonumber(expires) > now()) then return {removed = false} end
  local removed = call('HDEL', KEY.workers, args.worker) == 1
  call('ZREM', KEY.leases, args.worker)
  if call('HGET', KEY.dispatcher, 'worker') == args.worker then call('DEL', KEY.dispatcher) end
  for _, id in ipairs(call('SMEMBERS', assigned_key(args.worker))) do edit(KEY.attempts, id).revoked = args.how end
  call('DEL', assigned_key(args.worker))
  wake('dispatcher')
  wake('workers')
  return {removed = removed}
end

function ops.drain(args)
  even_when_full()
  for _, target in ipairs(args.targets) do call(args.drained and 'SADD' or 'SREM', KEY.drained, target) end
  wake('dispatcher')
  wake('workers')
  return {}
end
