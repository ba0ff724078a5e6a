-- What trials leave behind: logs and checkpoints.

-- raw[1] follows on from what was sent before; then `skipped` bytes were dropped; then comes raw[2].
function ops.append_log(args, raw)
  local attempt = peek(KEY.attempts, args.attempt)
  if not attempt or attempt.number ~= args.number or (attempt.revoked or 'finished') ~= 'finished' then
    return refused('fenced')
  end
  local key = trial_key(args.study, args.number, 'log')
  local piece = attempt.rank and 'piece-' .. attempt.rank.index or 'piece'
  local log = call('HMGET', key, 'head', 'tail', 'size', piece)
  if log[4] == args.piece then return {} end
  local head, tail = log[1] or '', log[2] or ''
  local room = args.head_bytes - #head
  head, tail = head .. string.sub(raw[1], 1, room), tail .. string.sub(raw[1], room + 1)
  tail = string.sub((args.skipped > 0 and '' or tail) .. raw[2], -args.tail_bytes)
  local size = tonumber(log[3] or 0) + #raw[1] + args.skipped + #raw[2]
  call('HSET', key, 'head', head, 'tail', tail, 'size', size, piece, args.piece)
  return {}
end

function ops.read_log(args)
  local key = trial_key(args.study, args.number, 'log')
  local size = tonumber(call('HGET', key, 'size') or 0)
  if size <= args.offset then return {size = size}, {'', ''} end
  return {size = size}, call('HMGET', key, 'head', 'tail')
end

function ops.blob(args)
  local bytes = call('HGET', study_key(args.study, 'blobs'), args.name)
  if not bytes then return refused('absent') end
  return {}, {bytes}
end

local function drop_checkpoint(study, number)
  local old = peek(study_key(study, 'checkpoints'), number)
  if old then call('HDEL', study_key(study, 'blobs'), old.location.path) end
  drop(study_key(study, 'checkpoints'), number)
end

-- Points the trial at a new checkpoint, whose bytes come along if it is to lie in Redis.
function ops.save(args, raw)
  local study, new = args.study, args.checkpoint
  local blobs, old = study_key(study, 'blobs'), peek(study_key(study, 'checkpoints'), args.number)
  if not owner(args.attempt, args.number) then
    -- A repeat of a save that went through is not refused: its writer would delete the file that we point at.
    if old and old.location.path == new.location.path then return {preempt = true} end
    return refused('fenced')
  end
  -- Were Redis to keep a checkpoint whose parameters it has lost, the trial could go on from it with others.
  if args.mark and not journal_reaches(study, args.mark[1], args.mark[2]) then return refused('rewound') end
  if new.location.place == 'redis' then
    local bytes = table.concat(raw)
    local total = #bytes
    for _, name in ipairs(call('HKEYS', blobs)) do
      if not old or name ~= old.location.path then total = total + call('HSTRLEN', blobs, name) end
    end
    if total > args.most_bytes then return refused('quota') end
    call('HSET', blobs, new.location.path, bytes)
  end
  if old and old.location.path ~= new.location.path then drop_checkpoint(study, args.number) end
  put(study_key(study, 'checkpoints'), args.number, new)
  local trial = open_trial(study, args.number)
  if trial.source then  -- it has a checkpoint of its own now
    set_source(study, trial, nil)
    set_state(study, trial, trial.state)
  end
  -- A trial that gets further between losses is not what keeps bringing workers down.
  if tonumber(new.step or -1) > tonumber(old and old.step or -1) then trial.losses, trial.shortages = nil, nil end
  local attempt = edit(KEY.attempts, args.attempt)
  if not attempt.saves then wake('dispatcher') end
  for _, rank in ipairs(ranks_of(attempt)) do rank.saves = true end
  return {preempt = (attempt.preempt or attempt.kill_at) and true or false, trial = trial}
end

-- Returns the pool's folder, after setting it to raw[1] if that is given.
function ops.home(_, raw)
  if raw[1] and raw[1] ~= call('GET', KEY.home) then
    even_when_full()
    call('SET', KEY.home, raw[1])
  end
  return call('GET', KEY.home) or 'null'
end

function ops.stored_files(args)
  local summary = '{"keep":' .. tally(args.study, 'keep')
    .. ',"home":' .. (call('GET', KEY.home) or 'null')
    .. ',"lent":' .. json_list(call('HVALS', study_key(args.study, 'lent')))
    .. ',"litter":' .. json_list(call('SMEMBERS', study_key(args.study, 'litter'))) .. '}'
  return summary, call('HGETALL', study_key(args.study, 'checkpoints'))
end

function ops.forget(args)
  even_when_full()
  for _, number in ipairs(args.checkpoints) do drop_checkpoint(args.study, number) end
  for _, json in ipairs(call('SMEMBERS', study_key(args.study, 'litter'))) do
    if args.litter[cjson.decode(json).path] then call('SREM', study_key(args.study, 'litter'), json) end
  end
  return {}
end
