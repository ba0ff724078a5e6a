-- Runs one operation. The reply is why it was refused, if it was, then its JSON, then its raw bytes.

-- Format 1 set no version before the first study, though it might have workers.
local stored_format = tonumber(call('GET', KEY.format) or (call('EXISTS', KEY.workers) == 1 and 1 or FORMAT))
if stored_format > FORMAT then return {'newer_format', cjson.encode({stored = stored_format, known = FORMAT})} end
if stored_format < FORMAT and ARGV[1] ~= 'migrate' then return {'older_format', '{}'} end

local raw = {}
for i = 3, #ARGV do raw[i - 2] = ARGV[i] end
local reply, bytes = ops[ARGV[1]](cjson.decode(ARGV[2]), raw)
if type(reply) == 'table' and reply.refused then return {reply.refused, '{}'} end
write_back()
return {'', type(reply) == 'string' and reply or cjson.encode(reply), bytes}
