-- From format 1 to format 2. Format 1 kept a run's interrupted trials in the run, a population's state in fields
-- of its own, the report that goes with a checkpoint in the name of its file, and one sampler for all runs.

local function migrate_trial(study, number, trial)
  local run, member = trial.run and peek(KEY.runs, trial.run), trial.member
  local need = run and run.waiting[number]
  trial.number, trial.need, trial.result, trial.member, trial.fate = tonumber(number), need, trial.fate, nil, nil
  local state = need and 'ready' or 'running'
  if call('ZSCORE', study_key(study, 'waiting'), number) then state = 'waiting' end
  if member then
    -- Without a run the interval is unknown. A member that had arrived then pauses again as soon as it starts.
    local round, interval = member.round or 0, run and run.scheduler.interval or 0
    trial.scheduler, trial.value, trial.steps = 'PBT', member.value, round * interval
    trial.data = tostring(member.arrived and round - 1 or round)
    set_source(study, trial, member.parent and {study = tonumber(study), number = member.parent})
    if run then state = 'paused' end  -- its scheduler resumes it, if it may train
  end
  set_state(study, trial, state)
end

local function migrate_study(study)
  for _, number in ipairs(call('HKEYS', study_key(study, 'open'))) do
    local trial = open_trial(study, number)
    if trial then migrate_trial(study, number, trial) end
  end
  for _, number in ipairs(call('HKEYS', study_key(study, 'checkpoints'))) do
    local checkpoint = edit(study_key(study, 'checkpoints'), number)
    local value = checkpoint and string.match(checkpoint.location.path, '_([^_]+)$')
    if value then checkpoint.value = ({nan = 'NaN', inf = 'Infinity', ['-inf'] = '-Infinity'})[value] or value end
    local step = checkpoint and checkpoint.step  -- format 1 wrote a long one with an exponent
    if step and math.abs(step) >= 1e14 then checkpoint.step = string.format('%.0f', step) end
  end
  for _, what in ipairs({'sampler', 'pruner'}) do
    local origin = call('HGET', study_key(study, what), 'origin')
    if origin then
      call('RENAME', study_key(study, what), shared_key(study, what, origin))
      call('ZADD', study_key(study, what .. 's'), 0, origin)
      for _, run in ipairs(where(KEY.runs, 'study', tonumber(study))) do run[what] = origin end
    end
  end
  call('DEL', study_key(study, 'members'), study_key(study, 'sampler:free'), study_key(study, 'pruner:free'))
end

local function migrate_runs(key)
  for _, id in ipairs(call('HKEYS', key)) do
    local run = edit(key, id) or {}
    run.waiting, run.study_finished, run.meetings = nil, nil, nil
    if run.scheduler then
      run.scheduler = {name = 'PBT', settings = cjson.encode(run.scheduler)}
      run.version, run.idle_reason = 'migrated', 'its members wait for each other'
    end
  end
end

local function live_workers(known_dead)
  for _, id in ipairs(silent_workers()) do known_dead[id] = true end
  local live = {}
  for _, id in ipairs(call('HKEYS', KEY.workers)) do
    if not known_dead[id] then live[#live + 1] = call('HGET', KEY.workers, id) end
  end
  return live
end

-- Migrates, unless a worker of the older format is live. Returns those that are.
function ops.migrate(args)
  if tonumber(call('GET', KEY.format) or 1) == FORMAT then return {} end
  local live = live_workers(args.known_dead)
  if #live > 0 then return {}, live end
  call('SET', KEY.format, 1)  -- a full Redis refuses this, and with it all that follows
  for _, id in ipairs(call('HKEYS', KEY.workers)) do call('ZADD', KEY.leases, -1, id) end
  call('DEL', KEY.dispatcher)
  for _, study in ipairs(call('HVALS', KEY.studies)) do
    migrate_study(study)
    migrate_runs(study_key(study, 'runs'))
  end
  migrate_runs(KEY.runs)
  call('SET', KEY.format, FORMAT)
  return {}
end
