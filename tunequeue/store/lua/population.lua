-- Population-based training. A member's state is kept with its trial, so that a later run can take it up.

local function members_of(run)
  local members, open = {}, study_key(run.study, 'open')
  for _, number in ipairs(call('SMEMBERS', study_key(run.study, 'members'))) do
    local trial = peek(open, number)
    if trial and trial.run == run.id and not trial.fate then members[number] = trial.member end
  end
  return members
end

local function add_member(run, number, member)
  local trial = edit(study_key(run.study, 'open'), number)
  enlist(run, trial)
  trial.member, run.waiting[tostring(number)] = member, {}
  call('SADD', study_key(run.study, 'members'), number)
end

-- The members that an earlier run left unfinished, or else new ones: enqueued trials first.
local function gather_population(run)
  local study, chosen = run.study, {}
  local waiting = study_key(study, 'waiting')
  for _, number in ipairs(call('SMEMBERS', study_key(study, 'members'))) do
    if call('ZSCORE', waiting, number) then chosen[#chosen + 1] = number end
  end
  local is_new = #chosen == 0
  if is_new then chosen = call('ZRANGE', waiting, 0, run.scheduler.population - 1) end
  for _, number in ipairs(chosen) do
    call('ZREM', waiting, number)
    write_state(study, number, 'RUNNING')
    add_member(run, number, peek(study_key(study, 'open'), number).member or {})
  end
  for _ = #chosen + 1, is_new and run.scheduler.population or 0 do
    add_member(run, new_trial(run, function() return {code = run.code} end), {})
  end
end

local function meet_fate(run, number)
  local trial, checkpoint = peek(study_key(run.study, 'open'), number), edit(study_key(run.study, 'checkpoints'), number)
  local values = trial.member.value ~= 'NaN' and {trial.member.value} or nil
  write_attr(run.study, number, 'outcome', string.lower(trial.fate))
  write_state(run.study, number, trial.fate, values and json_list(values))
  if checkpoint then checkpoint.values = values end
  close_trial(run.study, number, trial.fate)
end

-- Brings a member to a meeting, and tells it how things stand there.
function ops.arrive(args)
  local attempt = owner(args.attempt, args.number)
  if not attempt then return refused('fenced') end
  local run = edit(KEY.runs, attempt.run)
  local trial = edit(study_key(run.study, 'open'), args.number)
  if args.round > (trial.member.round or 0) then
    trial.member = {round = args.round, value = args.value, arrived = true}
    if reaches_target(run, args.value) then run.closed = run.closed or 'target' end
    changed(run)
  end
  local leave = attempt.preempt or attempt.kill_at or run.closed == 'failed'
  return '{"run":' .. run_json(run, members_of(run)) .. ',"fate":' .. cjson.encode(trial.fate or cjson.null)
    .. ',"leave":' .. tostring(leave and true or false) .. '}'
end

-- Applies a meeting's result, unless that has been done, or the population has changed since it was seen.
function ops.regroup(args)
  local run = edit(KEY.runs, args.run)
  if not run or (run.meetings or 0) ~= args.meeting then return {} end
  local members, open = members_of(run), study_key(run.study, 'open')
  for _, number in ipairs(args.members) do
    if not members[tostring(number)] then return {} end
  end
  run.meetings = args.meeting + 1
  for _, number in ipairs(args.members) do edit(open, number).member.arrived = nil end
  for _, parent in ipairs(args.parents) do
    local child = new_trial(run, function() return {code = run.code, parent = parent} end)
    add_member(run, child, {round = peek(open, parent).member.round, parent = parent})
    edit(open, child).seed = peek(open, parent).seed  -- so that it holds out the same data as its model did
  end
  for number, fate in pairs(args.fates) do
    local trial = edit(open, number)
    trial.fate = fate
    if not trial.attempt then meet_fate(run, number) end  -- a running one hears of it, and ends by itself
  end
  changed(run)
  settle(run.study)
  return {}
end
